"""File operations, which the portal runs on a node in a process that has become the user.

A request and its answer are each a frame: a line of JSON, then as many bytes as its `bytes` key
gives. Frames with `more` can precede the answer, as parts of a download or as keep-alives.

An operation is a function that is listed in server.py. The request's other keys are its keyword
arguments, so its name and parameters must match the caller in portal/files/user_files.py.
nodes/user_io is the client.
"""

CHUNK_BYTES = 256 * 1024
DRAFT_PREFIX = ".fairway-draft-"  # With 32 hexadecimal digits, names a file that is being written.
