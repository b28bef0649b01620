"""Small pieces that know nothing of replay."""
