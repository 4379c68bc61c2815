"""Studies of trained models, and the HTML reports that show them."""
