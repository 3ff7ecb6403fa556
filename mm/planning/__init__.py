"""Estimates of memory and time, and the settings that fit."""
