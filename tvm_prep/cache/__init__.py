"""The content cache of batches and sessions. Finding a bundle in it needs only numpy."""
