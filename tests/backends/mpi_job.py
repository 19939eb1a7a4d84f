"""A rank of Open MPI, with no bindings to install. It prints its node, and how many ranks it met."""

import ctypes
import os
import sys

mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
world, size = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world")), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_size(world, ctypes.byref(size))
mpi.MPI_Barrier(world)
os.write(1, f"rank on {os.uname().nodename} of {size.value}\n".encode())
mpi.MPI_Finalize()
