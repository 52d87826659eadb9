"""Production deployment: the configuration files of a site, and the checks of its set-up."""
