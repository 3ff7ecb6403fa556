"""The configs of Lightricks' trainers: LTX-2's, and the earlier one for LTX-Video."""
