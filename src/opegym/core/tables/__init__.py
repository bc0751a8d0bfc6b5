"""Users' tables: opening a file, typing its columns, and giving each column its role in a log."""
