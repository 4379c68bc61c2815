"""Features that stand apart from language modelling, each whole in its own folder.

No other package imports them. Each subclasses `Extension`, and has a line in `config/seams.py`.
"""
