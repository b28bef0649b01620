"""The way in: parsing what users push, and the one writer."""
