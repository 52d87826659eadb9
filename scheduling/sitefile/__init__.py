"""A site's queues, nodes, projects and users as TOML. docs/site-file.md lists the keys."""
