"""`verify`: shows that a layout takes the step that one process would."""
