"""The datasets that users open and combine, and the operations that create views of them."""
