"""C++ candidates for matrix products and attention."""
