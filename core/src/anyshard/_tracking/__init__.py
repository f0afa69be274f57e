"""Sends numbers, images and video from the main rank to files and services."""
