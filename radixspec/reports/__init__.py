"""A command's result, as data and in each form that it is shown in."""
