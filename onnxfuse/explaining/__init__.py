"""What fuses in a model, what does not, and why: as data, as source code, and as a web page."""
