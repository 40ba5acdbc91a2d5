"""The API server adapter. Objects are raw JSON: typed models are large and reject a new CSINode."""
