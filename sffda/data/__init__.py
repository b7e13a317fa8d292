"""Reading the user's images, class names and captions."""
