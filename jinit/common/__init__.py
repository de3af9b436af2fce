"""What every package needs: argument checks, arrays, tables, files and optional imports."""
