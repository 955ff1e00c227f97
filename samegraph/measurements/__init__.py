"""Optional measurements beside the times: memory, energy, profiles and MLPerf."""
