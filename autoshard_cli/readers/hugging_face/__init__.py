"""Hugging Face configs, through graph templates."""
