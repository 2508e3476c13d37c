"""Read draws and data as other programs and people save them."""
