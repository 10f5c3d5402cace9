"""The checks of launch/gpu-check.sh. Each runs the real commands in new processes, so a crash spoils no other."""
