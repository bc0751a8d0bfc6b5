"""The policies that a study can name, each made for the study's environment."""
