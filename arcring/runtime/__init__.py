"""The processes of a job: their groups and devices, and how they agree to stop."""
