"""`trainermon check`: walks a dump for `monitor.accuracy`, and tells what it found."""
