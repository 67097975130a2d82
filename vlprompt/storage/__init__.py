"""What is kept on disk: run folders, prompt files, identities and logs."""
