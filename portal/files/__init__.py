"""Access to users' files, for the Files page and the API."""
