"""The datasets that users open and combine, and operations such as `subset` and `split`."""
