"""The files of the original codebases, and the plugin for Dassl."""
