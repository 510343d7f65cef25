"""Reading and writing files: images, marks, models and exports."""
