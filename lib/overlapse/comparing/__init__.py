"""`compare`: whether a change helped, and what accounts for the difference."""
