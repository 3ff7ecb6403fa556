"""`mm prepare`: from raw footage to a manifest of captioned clips."""
