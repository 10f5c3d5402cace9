"""What a run says about itself: console lines, log files, trackers and readings of the machine."""
