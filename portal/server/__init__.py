"""What the web server needs beside Django: a thread pool, proxy headers, outages and migration."""
