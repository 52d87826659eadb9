"""The tunnel, which carries a node's commands and interactive sessions over one SSH channel."""
