"""Loading models and runs, their preprocessing and class names, and taps on their layers."""
