"""The losses that training minimises. `config/schema/objectives.py` has the table that names them."""
