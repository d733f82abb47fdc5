"""Terminal and HTML views of the plain data that workflows return."""
