"""What the web server needs beside Django: its worker pool, proxy headers, outages, upgrades."""
