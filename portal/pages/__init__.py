"""The portal's web pages. Each module has the views and routes of one topic."""
