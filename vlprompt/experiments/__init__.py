"""Work made of several runs, and the use of what they learn."""
