"""Code that patches its process, and so runs only in one made for it. Tests reach it through process.py."""
