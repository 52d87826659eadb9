"""The tunnel that carries commands and interactive sessions over one SSH channel."""
