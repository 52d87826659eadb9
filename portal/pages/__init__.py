"""The portal: a module for each topic."""
