"""Small wrappers around the operating system: accounts, descriptor limits and files."""
