"""The program that runs on every node.

It is shipped as a zip archive under another package name, so it uses relative imports, the
standard library alone, and nothing newer than Python 3.9. docs/agent-protocol.md describes it.
"""
