"""Where the policies so far have been, and the bonus for going elsewhere."""
