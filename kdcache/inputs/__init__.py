"""What every kind of input shares: sources, scanning, and decoded samples in memory."""
