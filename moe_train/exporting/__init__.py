"""`export`: a checkpoint as a folder that transformers and the serving engines load."""
