"""The one table for what was worked out under the settings in force."""
