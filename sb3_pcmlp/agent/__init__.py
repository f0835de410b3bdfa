"""What makes an SB3 algorithm of the parts: settings, the loop, callbacks and saving."""
