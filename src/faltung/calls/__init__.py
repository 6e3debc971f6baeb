"""The one path of every call: its key, the table of planned calls, and recorded programs."""
