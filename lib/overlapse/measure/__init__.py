"""Code that runs inside a rank. It needs only torch and the standard library."""
