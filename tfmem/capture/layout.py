"""The names of the files in a capture's folder."""

CAPTURE_FILE = "capture.json"
PROFILE_FOLDER = "profile"
NOTES_FILE = "notes.json"
SNAPSHOT_FILE = "snapshot.pickle"  # the part of PyTorch's history that has the peak
LOG_FILE = "worker.log"
PAGE_FILE = "report.html"
COMPARISON_FILE = "comparison.html"  # in the folder of the last of several runs
